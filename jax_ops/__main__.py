"""`python -m jax_ops`: trains two small models through every operator, and checks the results."""

import sys

from jax_ops._demo.run import main

if __name__ == "__main__":
    sys.exit(main())
