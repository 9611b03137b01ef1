# `cmake --install`, and CPack's .deb and tarball. The layout is fixed, since the binary finds its recipes
# from its own path (lua/qhost/recipe.lua), wherever the prefix is moved.
install(TARGETS qhost DESTINATION bin)
install(DIRECTORY recipes DESTINATION share/qhost USE_SOURCE_PERMISSIONS)
install(DIRECTORY lua DESTINATION share/qhost) # for editors; the binary has its own copy
install(DIRECTORY docs DESTINATION share/doc/qhost)
install(FILES README.md DESTINATION share/doc/qhost)

set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LoRA post-training of 4-bit mixture-of-experts models")
set(CPACK_PACKAGE_DESCRIPTION
    "qhost trains a LoRA on frozen NVFP4 weights, on CPUs or NVIDIA GPUs.\nIts SFT and RL loops are short Lua recipes.")
set(CPACK_PACKAGE_CONTACT "The qhost maintainers" CACHE STRING "The Maintainer field of the .deb")
set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_GENERATOR "")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# Depends is what the binary links. CUDA's libraries, NCCL and MPI are opened only when they are needed.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libretro-nestopia)
include(CPack)
