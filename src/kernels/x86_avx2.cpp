#define INSTRUCTION_SET avx2
#include "kernels/build.hpp"
