find_package(PkgConfig REQUIRED)
pkg_check_modules(audio REQUIRED IMPORTED_TARGET sndfile soxr kissfft-float)
sluice_layer(media PRIVATE PkgConfig::audio)
