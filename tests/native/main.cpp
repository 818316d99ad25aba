#include "harness.hpp"

int main(int argc, char** argv) {
  CHECK(argc == 2 && all_tests().count(argv[1]) == 1);
  all_tests()[argv[1]]();
}
