find_package(CURL REQUIRED)
sluice_layer(net PRIVATE CURL::libcurl)
