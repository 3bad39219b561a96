"""The backend's log. It has what runs in PyTorch as warnings, weights as information, and profiles for debugging."""

import logging

log = logging.getLogger("tenweft")
