#include "api/features.h"

#include <fmt/core.h>

#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {

// Where vLLM sends an image's tensors, this sends its URL, which is smaller and as opaque to a router.
json::value features_of(std::span<const PlacedImage> images, std::string_view mm_processor_kwargs,
                        const Field& body) {
  const std::string_view payload = body["mm_payload"].one_of({"tensors", "metadata", "none"});
  if (images.empty()) return nullptr;
  const auto listed = [&](const auto& of_image) {
    json::object modalities;
    json::array& items = modalities["image"].emplace_array();
    for (const PlacedImage& placed : images) items.push_back(of_image(placed));
    return modalities;
  };
  json::object features{{"kwargs_data", nullptr}, {"mm_metadata", nullptr}};
  features["mm_hashes"] = listed([](const PlacedImage& placed) { return json::string(placed.hash); });
  features["mm_placeholders"] = listed([](const PlacedImage& placed) {
    return json::object{{"offset", placed.offset}, {"length", placed.rows * placed.columns}};
  });
  if (payload.empty() || payload == "tensors") {
    features["kwargs_data"] = listed([](const PlacedImage& placed) {
      return placed.image.url.empty() ? json::value() : json::value(placed.image.url);
    });
  }
  if (payload != "none") {
    features["mm_metadata"] = listed([](const PlacedImage& placed) {
      return json::string(fmt::format("{}x{}", placed.rows, placed.columns));
    });
  }
  if (!mm_processor_kwargs.empty())
    features["mm_processor_kwargs"] = parse_object(mm_processor_kwargs, "mm_processor_kwargs");
  return features;
}

void read_features(const Field& features, GenerateRequest& request) {
  if (features.object_text().empty()) return;
  refuse_unsupported(features, {"kwargs_refs"});
  refuse_unsupported(features["mm_hashes"], {"audio", "video"});
  // The images themselves decide these, and the prompt's tokens must agree.
  features["mm_placeholders"].mark_read();
  features["mm_metadata"].mark_read();
  const std::vector<Field> hashes = features["mm_hashes"]["image"].items(limits::kImages);
  const Field data = features["kwargs_data"]["image"];
  const std::vector<Field> urls = data ? data.items(limits::kImages) : std::vector(hashes.size(), data);
  if (urls.size() != hashes.size()) data.refuse(fmt::format("one for each of the {} hashes", hashes.size()));
  for (size_t index = 0; index < hashes.size(); ++index) {
    request.images.push_back({.url = std::string(urls[index].text()),
                              .field = (urls[index] ? urls : hashes)[index].path(),
                              .uuid = std::string(hashes[index].required().text())});
  }
  request.mm_processor_kwargs = read_image_sizes(features["mm_processor_kwargs"]);
}

}  // namespace sluice::api
