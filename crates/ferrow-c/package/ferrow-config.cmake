# Gives the targets ferrow::ferrow, which is the shared library, and ferrow::static.
get_filename_component(_ferrow_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET ferrow::ferrow)
  add_library(ferrow::ferrow SHARED IMPORTED)
  add_library(ferrow::static STATIC IMPORTED)
  set_target_properties(ferrow::ferrow ferrow::static PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_ferrow_prefix}/include")
  set_target_properties(ferrow::ferrow PROPERTIES
    IMPORTED_LOCATION "${_ferrow_prefix}/lib/libferrow.so.0" IMPORTED_SONAME libferrow.so.0)
  set_target_properties(ferrow::static PROPERTIES
    IMPORTED_LOCATION "${_ferrow_prefix}/lib/libferrow.a" INTERFACE_LINK_LIBRARIES "pthread;dl;m")
endif()
