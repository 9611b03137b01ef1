# Writes OUTPUT, the C file with the two lists of host/bind/modules.h, from the tree at ROOT.
set(text "#include \"host/bind/modules.h\"\n\n")

file(GLOB bindings RELATIVE ${ROOT}/host/bind ${ROOT}/host/bind/*_module.c)
foreach(file IN LISTS bindings)
  string(REPLACE "_module.c" "" name ${file})
  string(APPEND text "int bind_${name}_module(lua_State *L);\n")
  string(APPEND native "    {\"qhost.native.${name}\", bind_${name}_module},\n")
endforeach()

file(GLOB_RECURSE scripts RELATIVE ${ROOT}/lua ${ROOT}/lua/qhost/*.lua)
foreach(file IN LISTS scripts)
  string(REGEX REPLACE "(/init)?\\.lua$" "" name ${file})
  string(REPLACE "/" "." name ${name})
  string(MAKE_C_IDENTIFIER ${file} symbol)
  file(READ ${ROOT}/lua/${file} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND text "static const unsigned char ${symbol}[] = {${bytes}0};\n")
  string(APPEND embedded "    {\"${name}\", \"@lua/${file}\", ${symbol}, sizeof ${symbol} - 1},\n")
endforeach()

string(APPEND text "\nconst NativeModule native_modules[] = {\n${native}    {0},\n};\n")
string(APPEND text "\nconst EmbeddedModule embedded_modules[] = {\n${embedded}    {0},\n};\n")
file(WRITE ${OUTPUT} "${text}")
