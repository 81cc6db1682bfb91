sluice_suite(cli sluice_cli)
