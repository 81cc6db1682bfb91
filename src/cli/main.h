// The command line's entry point.
#pragma once

namespace sluice::cli {

// Runs the command, and returns its exit status.
int main(int count, char** values);

}  // namespace sluice::cli
