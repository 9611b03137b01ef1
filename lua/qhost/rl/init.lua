-- q.rl: the parts of an RL loop.
local groups = require "qhost.rl.groups"

return {
  add_advantages = groups.add_advantages,
  dynamic_sampling = groups.dynamic_sampling,
  has_variance = groups.has_variance,
  reward_stats = groups.reward_stats,

  gives_answer = require("qhost.rl.answers").gives_answer,
  player = require("qhost.rl.player").new,
}
