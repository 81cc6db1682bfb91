sluice_suite(server sluice_server)
