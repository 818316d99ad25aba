#define INSTRUCTION_SET baseline
#include "kernels/build.hpp"
