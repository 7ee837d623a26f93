"""Watch and steer a language model's search for fast kernels."""

__version__ = "0.1.0"
