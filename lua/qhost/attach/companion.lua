return require("qhost.attach").follow
