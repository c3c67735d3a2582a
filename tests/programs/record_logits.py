"""Writes the missing *_logits.json. It needs Transformers and PyTorch, which the tests then do not.

GPT-2 is OpenAI's, under the MIT licence. SmolLM2 is Hugging Face's, under Apache-2.0.
"""

import json
from pathlib import Path

import torch
import transformers

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TEXT = "A window is a pair of integers. " * 9
POSITIONS, CLASSES = [0, 1, 17, 40, 72], [13, 257, 4324, 37014, -1]


def record(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    # In float64: at some tokens, two float32 implementations differ by 0.003.
    model = transformers.AutoModelForCausalLM.from_pretrained(name).double()
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    return {
        "source": f"transformers {transformers.__version__}",
        "model": name,
        "text": TEXT,
        "tokens": tokens,
        "positions": POSITIONS,
        "classes": CLASSES,
        "logits": logits[POSITIONS][:, CLASSES].tolist(),
    }


if __name__ == "__main__":
    for key, name in MODELS.items():
        if not (path := Path(__file__).with_name(f"{key}_logits.json")).exists():
            path.write_text(json.dumps(record(name)) + "\n")
