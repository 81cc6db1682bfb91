find_package(Boost 1.81 REQUIRED COMPONENTS json)
sluice_layer(chat USES sluice_text PRIVATE Boost::json)
