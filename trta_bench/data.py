"""In a checkout, the top-level `data.py`. A wheel carries that file here instead."""

from data import *  # noqa: F403
