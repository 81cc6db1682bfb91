#include "server/reply_producer.h"

#include <utility>

namespace sluice::server {

ReplyProducer::ReplyProducer(Serving& serving, api::Call call, api::Protocol protocol, Origin origin)
    : lease_(origin.lease),
      record_(origin.record),
      writer_(std::move(call.writer)),
      stream_(serving.submit(call.request, writer_->streams(), std::move(origin))),
      protocol_(protocol) {
  writer_->start(stream_->take_prompts(), call.request.n);
  update_record();
}

void ReplyProducer::update_record() const {
  if (!record_) return;
  const api::Usage& usage = writer_->usage();
  record_->set_tokens({usage.prompt, usage.cached, usage.output});
  if (writer_->failure()) record_->set_reason(writer_->failure()->message);
}

bool ReplyProducer::advance() {
  if (writer_->finished()) return true;
  for (RequestOutput& output : stream_->take()) writer_->add(std::move(output));
  update_record();
  return writer_->finished();
}

bool ReplyProducer::pull(std::string& out) {
  const bool ended = advance();
  if (writer_->streams()) {
    writer_->take_stream(out);
  } else if (ended && writer_->failure()) {
    out += api::to_json(api::error_body(protocol_, *writer_->failure()));
  } else if (ended) {
    more_ = writer_->take_pieces();
    out += std::exchange(more_.front(), {});
  }
  return ended;
}

bool ReplyProducer::abort(std::string_view message) {
  if (!advance()) writer_->abort({503, std::string(message)});
  update_record();
  return true;
}

void ReplyProducer::keep_alive(std::string& out) {
  if (writer_->finished()) return;
  writer_->keep_alive();
  writer_->take_stream(out);
}

void ReplyProducer::cancel() {
  if (advance()) return;
  stream_.reset();
  writer_->add({.events = {Finished{FinishReason::kCancelled}}});
}

HttpResponse respond_with(std::shared_ptr<Producer> producer, bool streams) {
  return {.content_type = streams ? kEventStreamType : kJsonType, .producer = std::move(producer)};
}

}  // namespace sluice::server
