// Feeds a RequestStream's outputs to a Writer, and the Writer's bytes to a connection.
#pragma once

#include <memory>

#include "api/writer.h"
#include "server/http.h"
#include "server/serving.h"

namespace sluice::server {

class ReplyProducer : public Producer {
 public:
  // Starts the call. Throws RequestError.
  ReplyProducer(Serving& serving, api::Call call, api::Protocol protocol, Origin origin);

  void watch(std::function<void()> wake) override { stream_->watch(std::move(wake)); }
  bool pull(std::string& out) override;
  void keep_alive(std::string& out) override;
  bool abort(std::string_view message) override;
  std::vector<std::string> take_more() override { return std::move(more_); }
  int status() const override { return writer_->failure() ? writer_->failure()->status : 200; }

  const api::Writer& writer() const { return *writer_; }
  // Gives the writer the outputs that have come. True once the reply has ended.
  bool advance();
  // Ends a reply of one choice where it stands.
  void cancel();

 private:
  void update_record() const;

  Lease lease_;
  std::shared_ptr<RequestRecord> record_;  // may be null
  std::unique_ptr<api::Writer> writer_;
  std::unique_ptr<RequestStream> stream_;
  api::Protocol protocol_;
  std::vector<std::string> more_;
};

HttpResponse respond_with(std::shared_ptr<Producer> producer, bool streams);

}  // namespace sluice::server
