"""The report of `allocator run --stats`.

Each process keeps its figures up to date in a file, so they outlast it however it ends. The main
process adds the files up when it ends.
"""
