-- q.rl: the parts of an RL loop.
local groups = require "qhost.rl.groups"
local minibatches = require "qhost.rl.minibatches"
local objectives = require "qhost.rl.objectives"
local scores = require "qhost.rl.scores"

return {
  add_advantages = groups.add_advantages,
  dynamic_sampling = groups.dynamic_sampling,
  prefetch = require "qhost.rollout.prefetch",
  has_variance = groups.has_variance,
  reward_stats = groups.reward_stats,

  clipped = objectives.clipped,
  importance = objectives.importance,
  kl = objectives.kl,

  add_old_logp = scores.add_old_logp,
  add_reference = scores.add_reference,
  margin = scores.margin,
  pair_up = scores.pair_up,

  merge_stats = minibatches.merge_stats,
  minibatches = minibatches.deal,

  gives_answer = require("qhost.answers").gives_answer,
  player = require("qhost.rl.player").new,
}
