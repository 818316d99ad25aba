#!/bin/sh
# run.sh FOLDER PROGRAM [ARGUMENT...]: runs a program with the libraries that fetch.sh unpacked.
# They need a newer C library than the machine may have, and so that one's own loader.
set -eu
root=$(cd "$1/root" && pwd)
shift
libraries=$(echo "$root"/usr/lib/*-linux-gnu)
export ALLOCATOR_MIGRAPHX_LIBRARY="$libraries/libmigraphx_c.so.3"
export ALLOCATOR_TEST_MIGRAPHX_HEADER="$root/usr/include/migraphx/migraphx.h"
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries:$libraries/migraphx/lib" "$@"
