sluice_suite(llm sluice_llm sluice_api)
