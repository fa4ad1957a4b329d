#include "trainer/commands/worker.h"

int main(int argc, char** argv) { return allstep::trainer::run_built_in(argc, argv); }
