import contextlib
import gc
import os

# Before JAX starts: test workers share the GPU and the cores, and sharding needs several devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault(
    "XLA_FLAGS",
    # Or XLA would choose products by timing them, and their errors would differ from run to run.
    "--xla_gpu_autotune_level=0 "
    # On a CPU, the older emitters compile the many tiny programs far sooner.
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
)
os.environ.setdefault("JAX_OPS_PORTABLE", "0")  # See harness.portable_kernels.

import jax

jax.config.update("jax_num_cpu_devices", 8)

import emulator  # noqa: E402
import harness  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from operator_table import OPERATORS  # noqa: E402

from jax_ops._core import explain, extension, plan  # noqa: E402
from jax_ops._losses import fused, linear  # noqa: E402

# On a CPU, the many tiny programs would spend most of their time in LLVM.
jax.config.update("jax_disable_most_optimizations", not harness.HAS_GPU)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--hopper", action="store_true", help="emulate Hopper's kernels in every test")


def pytest_configure(config):
    config.addinivalue_line("markers", "hopper: needs Hopper's kernels, on a GPU or the emulator")
    config.addinivalue_line("markers", "portable: keeps the portable kernels under --hopper")
    if not harness.HAS_GPU and not hasattr(config, "workerinput"):
        emulator.build()


def pytest_collection_finish():
    gc.freeze()  # Tracing makes much garbage, and each collection would walk every module.


def pytest_report_header():
    device = jax.devices()[0].device_kind if harness.HAS_GPU else "the CPU emulator"
    return f"jax {jax.__version__}, kernels run on: {device}"


@pytest.fixture(scope="session", autouse=True)
def _kernels():
    if not harness.HAS_GPU:
        harness.use_emulator()


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Modules share many small programs, which `_free_compiled_programs` drops from memory."""
    if not harness.HAS_GPU:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _hopper(request):
    is_needed = request.node.get_closest_marker("hopper")
    if is_needed and harness.HAS_GPU and not harness.IS_HOPPER:
        pytest.skip("needs Hopper")
    is_portable = request.node.get_closest_marker("portable")
    is_asked = request.config.getoption("hopper") and not is_portable
    is_emulated = not harness.HAS_GPU and (is_needed or is_asked)
    with harness.emulated_hopper() if is_emulated else contextlib.nullcontext():
        yield


@pytest.fixture
def planned(monkeypatch):
    """The names of the kernels in what the test has compiled so far."""
    names, choose = set(), plan.choose

    def recorded(*arguments, **options):
        chosen = choose(*arguments, **options)
        names.update(launch.kernel for launch in chosen.launches)
        return chosen

    monkeypatch.setattr(plan, "choose", recorded)
    return names


@pytest.fixture
def fused_at_any_size(monkeypatch):
    """`linear_cross_entropy` takes the fused product. A cached trace would not."""
    for name in ("is_faster", "has_faster_gradient"):
        monkeypatch.setattr(fused, name, lambda *_: True)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def tails_at_any_size(monkeypatch):
    """The linear losses cut an odd head into a bulk and a tail."""
    monkeypatch.setattr(linear, "_LEAST_LARGE_HEAD", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=["xla", "cuda"])
def implementation(request):
    """ "cuda" either runs a kernel, on the GPU or the emulator, or raises: it cannot fall back."""
    return request.param


@pytest.fixture(params=OPERATORS)
def operator(request):
    with jax.default_matmul_precision("highest"):
        yield OPERATORS[request.param]


@pytest.fixture
def on_a_gpu(monkeypatch):
    """For `explain`. With no GPU, the emulator plans in its place."""
    if not harness.HAS_GPU:
        monkeypatch.setitem(extension._extensions, "cuda", extension.for_platform("cpu"))
        monkeypatch.setattr(explain, "_platform", lambda: "cuda")
