find_package(OpenSSL 3 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hiredis REQUIRED IMPORTED_TARGET hiredis)
sluice_layer(engine USES sluice_executor sluice_base PRIVATE OpenSSL::Crypto PkgConfig::hiredis ${CMAKE_DL_LIBS})
