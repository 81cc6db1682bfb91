find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)
sluice_layer(service USES sluice_chat sluice_engine sluice_models sluice_base Threads::Threads
             PRIVATE sluice_media sluice_net ZLIB::ZLIB Boost::json SQLite::SQLite3)
