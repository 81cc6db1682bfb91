find_package(PkgConfig REQUIRED)
pkg_check_modules(audio REQUIRED IMPORTED_TARGET sndfile soxr kissfft-float)
pkg_check_modules(images REQUIRED IMPORTED_TARGET libpng libturbojpeg libwebp libexif)
sluice_layer(media PRIVATE PkgConfig::audio PkgConfig::images)
