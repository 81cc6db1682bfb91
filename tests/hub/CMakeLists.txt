sluice_suite(hub sluice_hub)
