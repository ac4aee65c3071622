// Which experts each token gets, and the sum of what they give it.
#pragma once

#include "functions.h"

namespace {

// Best first. Of equal logits the earlier expert wins, and a row of NaN still gets real experts.
void choose_experts(const Op& op, const float* logits, int32_t* chosen, float* weights) {
  const Routing& routing = op.routing;
  for (int expert = 0; expert < routing.experts; ++expert) {
    int rank = std::min(expert, routing.chosen);
    for (; rank > 0 && logits[expert] > logits[chosen[rank - 1]]; --rank) {
      if (rank < routing.chosen) chosen[rank] = chosen[rank - 1];
    }
    if (rank < routing.chosen) chosen[rank] = expert;
  }

  const float peak = logits[chosen[0]];
  const int rivals = routing.weights_sum_to_one ? routing.chosen : routing.experts;
  float total = 0;
  for (int i = 0; i < rivals; ++i) {
    total += std::exp(logits[routing.weights_sum_to_one ? chosen[i] : i] - peak);
  }
  for (int rank = 0; rank < routing.chosen; ++rank) {
    const float scale = op.vector ? op.vector[chosen[rank]] : 1;
    weights[rank] = std::exp(logits[chosen[rank]] - peak) / total * scale;
  }
}

void route(const Op& op, int rows, Routes& routes, ThreadPool& pool) {
  const int chosen = op.routing.chosen, choices = rows * chosen;
  routes.experts.resize(choices), routes.weights.resize(choices);
  for_rows(rows, pool, [&](int row) {
    choose_experts(op, op.input.row(row), &routes.experts[row * chosen],
                   &routes.weights[row * chosen]);
  });

  // A counting sort: each expert's end, counted down to its first place.
  std::vector<int32_t>& bounds = routes.first_places;
  bounds.assign(op.routing.experts + 1, 0);
  for (const int expert : routes.experts) ++bounds[expert];
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
  routes.places.resize(choices), routes.rows.resize(choices);
  for (int choice = choices - 1; choice >= 0; --choice) {
    const int place = routes.places[choice] = --bounds[routes.experts[choice]];
    routes.rows[place] = choice / chosen;
  }
}

// In the token's own order of its experts, which no other row can change.
void combine(const Op& op, int row, const Routes& routes) {
  float* output = op.output.row(row);
  std::fill_n(output, round_up(op.output.width, kLanes), 0.0f);
  for (int choice = row * op.routing.chosen; choice < (row + 1) * op.routing.chosen; ++choice) {
    const float* result = op.input.row(routes.places[choice]);
    const Floats weight = splat(routes.weights[choice]);
    for (int i = 0; i < op.output.width; i += kLanes) {
      store(output + i, multiply_add(load<Floats>(result + i), weight, load<Floats>(output + i)));
    }
  }
}

}  // namespace
