find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_suite(client sluice_client Boost::json)
