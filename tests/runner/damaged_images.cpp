// Searches 3,000 damaged copies of the cubin on stdin, for the sanitizers to watch. It prints how
// often the kernel `waits` could not be cleared.

#include <iostream>
#include <iterator>
#include <random>
#include <vector>

#include "artifact_loader/early_release.hpp"

int main() {
  const std::vector<char> whole(std::istreambuf_iterator<char>(std::cin), {});
  std::mt19937 generator(1);
  int doubted = 0;
  for (int round = 0; round < 3000; ++round) {
    const size_t size = round % 8 ? whole.size() : 1 + generator() % whole.size();
    std::vector<char> image(whole.begin(), whole.begin() + size);
    for (int left = 6; left > 0; --left) image[generator() % size] = generator();
    doubted += artifact_loader::EarlyReleases({image.data(), size}).possible_in("waits");
  }
  std::cout << doubted;
}
