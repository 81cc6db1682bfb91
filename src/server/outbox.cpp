#include "server/outbox.h"

namespace sluice::server {

class Outbox::Reader final : public Producer {
 public:
  Reader(std::shared_ptr<Outbox> outbox, std::shared_ptr<void> work)
      : outbox_(std::move(outbox)), work_(std::move(work)) {}

  ~Reader() override { watch({}); }

  void watch(std::function<void()> wake) override {
    const std::lock_guard lock(outbox_->mutex_);
    outbox_->wake_ = std::move(wake);
  }

  bool pull(std::string& out) override {
    const std::lock_guard lock(outbox_->mutex_);
    out += std::exchange(outbox_->bytes_, {});
    return outbox_->ended_;
  }

  int status() const override {
    const std::lock_guard lock(outbox_->mutex_);
    return outbox_->status_;
  }

  Headers headers() const override {
    const std::lock_guard lock(outbox_->mutex_);
    return outbox_->headers_;
  }

 private:
  std::shared_ptr<Outbox> outbox_;
  std::shared_ptr<void> work_;
};

std::shared_ptr<Producer> Outbox::producer(std::shared_ptr<Outbox> outbox, std::shared_ptr<void> work) {
  return std::make_shared<Reader>(std::move(outbox), std::move(work));
}

void Outbox::add_header(std::string name, std::string value) {
  const std::lock_guard lock(mutex_);
  headers_.emplace_back(std::move(name), std::move(value));
}

void Outbox::put(std::string_view bytes, bool ends, int status) {
  const std::lock_guard lock(mutex_);
  bytes_ += bytes;
  ended_ = ends;
  status_ = status;
  if (wake_) wake_();
}

}  // namespace sluice::server
