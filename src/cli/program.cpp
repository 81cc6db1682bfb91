// All of the installed program, whose code is in libsluice.so.
#include "cli/main.h"

int main(int count, char** values) { return sluice::cli::main(count, values); }
