sluice_suite(text sluice_text)
