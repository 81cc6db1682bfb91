sluice_suite(checkpoint sluice_hub)
