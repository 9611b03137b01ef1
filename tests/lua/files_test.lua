local files = require "qhost.files"
local t = require "tests.lua.testing"

t.test("files are written, listed, renamed and read", function()
  local folder = t.folder() .. "/a b/c"
  files.make_folder(folder)
  files.write(folder .. "/z", "one\0two")
  files.write(folder .. "/B", "")
  files.rename(folder .. "/z", folder .. "/a")
  t.equal(files.list(folder), { "B", "a" })
  t.equal(files.read(folder .. "/a"), "one\0two")
  t.equal(
    { files.exists(folder), files.exists(folder .. "/a"), files.exists(folder .. "/z") },
    { true, true, false }
  )
  t.equal({ files.is_folder(folder), files.is_folder(folder .. "/a") }, { true, false })
end)

t.test("remove never follows a link", function()
  local kept, folder = t.folder(), t.folder()
  files.write(kept .. "/file", "kept")
  files.make_folder(folder .. "/tree/deep")
  os.execute(("ln -s '%s' '%s/tree/deep/link' && ln -s '%s' '%s/link'"):format(kept, folder, kept, folder))
  t.equal(files.list(folder), { "link", "tree" })
  files.remove(folder .. "/link/")
  files.remove(folder .. "/tree")
  files.remove(folder .. "/missing")
  t.raises("must end in a name", files.remove, kept .. "/.")
  t.equal(files.list(folder), {})
  t.equal(files.read(kept .. "/file"), "kept")
end)

t.test("errors name the path", function()
  local folder = t.folder()
  t.raises("can't read " .. folder .. "/x: No such file", files.read, folder .. "/x")
  t.raises("can't read " .. folder .. ": Is a directory", files.read, folder)
  t.raises("can't write " .. folder .. "/x/y", files.write, folder .. "/x/y", "")
  t.raises("can't list " .. folder .. "/x", files.list, folder .. "/x")
  t.raises("can't rename " .. folder .. "/x", files.rename, folder .. "/x", folder .. "/y")
  t.raises("has a NUL byte", files.remove, folder .. "\0/x")
  t.raises("a path must be a string, got nil", files.exists, nil)
end)

t.finish()
