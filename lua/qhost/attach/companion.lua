-- What lua/qhost/run/companions.lua starts for each run.
return require("qhost.attach").follow
