find_package(PkgConfig REQUIRED)
pkg_check_modules(audio REQUIRED IMPORTED_TARGET sndfile soxr kissfft-float)
pkg_check_modules(images REQUIRED IMPORTED_TARGET libpng libturbojpeg libwebp libexif)
sluice_layer(media PRIVATE PkgConfig::audio PkgConfig::images ${CMAKE_DL_LIBS})
# Only its headers: the libraries are opened at run time.
pkg_check_modules(ffmpeg REQUIRED libavformat>=59.27 libavcodec)
target_include_directories(sluice_media SYSTEM PRIVATE ${ffmpeg_INCLUDE_DIRS})
