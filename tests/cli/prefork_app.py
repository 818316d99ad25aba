"""A WSGI application with preloaded weights, for gunicorn."""

import os

import numpy as np
from numpy._core.multiarray import get_handler_name

random = np.random.default_rng(0)
LAYERS = [(random.standard_normal((1024, 1024)) / 32).astype("float32") for _ in range(32)]


def application(environ, start_response):
    x = np.ones((256, 1024), "float32")
    for weights in LAYERS[:4]:
        x = np.tanh(x @ weights)
    start_response("200 OK", [])
    return [f"{os.getpid()} {get_handler_name(x) == 'allocator'} {x.sum()}".encode()]
