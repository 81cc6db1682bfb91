sluice_suite(mpi sluice_mpi sluice_cpu)
set(shared ${PROJECT_SOURCE_DIR}/tests/backend/harness.cpp ${PROJECT_SOURCE_DIR}/tests/backend/interpreter.cpp)
target_sources(mpi_test PRIVATE ${shared})
set_source_files_properties(${shared} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
