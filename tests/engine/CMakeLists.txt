sluice_suite(engine sluice_engine)
