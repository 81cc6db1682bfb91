find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(fmt REQUIRED)
find_package(ZLIB REQUIRED)
sluice_layer(llm USES sluice_chat sluice_engine sluice_models sluice_base Threads::Threads
             PRIVATE sluice_backends sluice_mpi sluice_hub sluice_media sluice_net ZLIB::ZLIB Boost::json fmt::fmt)
target_compile_definitions(sluice_llm PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
