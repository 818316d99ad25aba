#define INSTRUCTION_SET avx512
#include "kernels/build.hpp"
