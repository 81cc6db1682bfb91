sluice_suite(base sluice_base ${HWLOC})
