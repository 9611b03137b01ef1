std = "luajit"
max_line_length = false -- stylua wraps code
self = false
exclude_files = { "build*/", ".tools/", ".venv/", "runs/" }
files["lua/types/"] = { unused = false, unused_args = false }
