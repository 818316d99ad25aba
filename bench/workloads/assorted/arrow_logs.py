"""Arrow alone reads a CSV of requests, filters, groups and sorts it, and writes an IPC stream."""

import random

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv


def build(threads):
    pa.set_cpu_count(threads)
    rng = random.Random(0)
    lines = "".join(
        f"{rng.randrange(20_000)},/shop/{rng.randrange(40)}/item-{rng.randrange(300)},"
        f"{rng.choice((200, 200, 200, 304, 404))},{rng.randrange(100_000)}\n"
        for _ in range(50_000)
    )
    text = pa.py_buffer(b"user,path,status,size\n" + lines.encode() * 12)

    def step(i):
        table = csv.read_csv(pa.BufferReader(text)).filter(pc.field("status") != 404)
        table = table.append_column("page", pc.utf8_upper(table["path"]))
        pages = table.group_by("page").aggregate([("size", "sum"), ("user", "max")])
        largest = table.filter(pc.field("size") > 60_000 + i).sort_by([("size", "descending")])
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), largest.schema) as stream:
            stream.write_table(largest)
        return pc.sum(pages["size_sum"]).as_py() + pages.num_rows + sink.getvalue().size

    return step
