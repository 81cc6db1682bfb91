find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(fmt REQUIRED)
sluice_layer(api USES Boost::json fmt::fmt)
