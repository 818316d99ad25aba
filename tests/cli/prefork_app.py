"""A WSGI application with preloaded weights, for gunicorn."""

import os
import sys

import numpy as np

random = np.random.default_rng(0)
LAYERS = [(random.standard_normal((1024, 1024)) / 32).astype("float32") for _ in range(32)]


def application(environ, start_response):
    x = np.ones((256, 1024), "float32")
    for weights in LAYERS[:4]:
        x = np.tanh(x @ weights)
    start_response("200 OK", [])
    return [f"{os.getpid()} {'allocator' in sys.modules} {x.sum()}".encode()]
