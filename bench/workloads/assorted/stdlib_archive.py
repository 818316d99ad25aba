"""The standard library alone serialises and compresses records, on a pool of threads.

Its large buffers are bytes and strings, and many of them grow by realloc.
"""

import base64
import io
import json
import pickle
import random
import zlib
from concurrent.futures import ThreadPoolExecutor


def round_trip(records):
    """Returns a checksum of the records after they were packed and unpacked."""
    lines = bytearray()
    for record in records:
        lines += json.dumps(record).encode() + b"\n"
    pickle.dump({"lines": bytes(lines), "records": records}, file := io.BytesIO())
    message = base64.b64encode(zlib.compress(file.getvalue(), 1))
    unpacked = pickle.loads(zlib.decompress(base64.b64decode(message)))
    return zlib.crc32(unpacked["lines"].decode().upper().encode())


def build(threads):
    rng = random.Random(0)
    phrases = [rng.randbytes(24).hex() for _ in range(30)]
    batches = [
        [{"id": k, "body": " ".join(rng.choices(phrases, k=40))} for k in range(count)]
        for count in (300, 2500, 800, 1500)
    ]
    pool = ThreadPoolExecutor(threads)

    def step(i):
        return sum(pool.map(round_trip, [batch[i % 7 :] for batch in batches]))

    return step
