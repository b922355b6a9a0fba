// The CUDA kernel of every operator. It checks and counts the call, and then computes, records or skips it.
#pragma once

#include <sstream>
#include <unordered_map>

#include "rules.h"
#include "stand_ins.h"

namespace simulated {

// The CPU's and the meta kernels run with no autograd, autocast or Python mode above them.
struct BelowEverything : c10::impl::ForceDispatchKeyGuard {
  BelowEverything()
      : ForceDispatchKeyGuard(c10::DispatchKeySet(DispatchKey::BackendSelect),
                              c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

// One call, with its device tensors replaced by aliases.
struct Call {
  Stack stack;  // The arguments, and then the results.
  std::vector<std::pair<Tensor, Tensor>> aliases;  // Each device tensor, with its alias.
};

inline void note_launch(const std::string& name, int device) {
  count("kernel:" + name);
  count("stream:" + std::to_string(current_streams[device]));
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name().substr(op.schema().name().rfind(':') + 1)) {
    auto found = STAND_INS.find(c10::toString(op.operator_name()));
    stand_in_ = found == STAND_INS.end() ? nullptr : found->second;
    for (const c10::Argument& argument : op.schema().arguments()) {
      has_out_ |= argument.is_out();
      is_in_place_ |= is_written(argument);
    }
    is_in_place_ &= !has_out_;
    for (const c10::Argument& result : op.schema().returns()) is_in_place_ &= is_written(result);
  }

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack* stack) {
    Stack arguments = torch::jit::pop(*stack, op_.schema().arguments().size());
    BelowEverything guard;
    for (IValue& result : launch(arguments)) stack->push_back(std::move(result));
  }

 private:
  c10::OperatorHandle op_;
  std::string name_;
  StandIn stand_in_;
  bool has_out_ = false, is_in_place_ = false;
  std::unordered_map<std::string, Stack> known_layouts_;

  Stack launch(const Stack& arguments) {
    if (name_ == "copy_" && arguments[0].toTensor().is_meta()) return {arguments[0]};
    int device = common_device(name_, op_.schema(), arguments);
    Graph* graph = capture_of(current_streams[device]);
    std::string wait = wait_of(name_, arguments);
    if (!wait.empty()) host_wait(wait, graph);
    if (CUBLAS.contains(name_)) take_workspace(device);
    c10::DataPtr scratch = device_memory(scratch_bytes(name_, arguments), device);
    if (graph) return record(*graph, arguments, device);
    note_launch(name_, device);
    if (shapes_only && name_ == "copy_") return copy_if_known(arguments, device);
    if (shapes_only && wait.empty() && !is_worth_computing(arguments, device)) return skip(arguments, device);
    return compute(arguments, device);
  }

  Stack compute(const Stack& arguments, int device) {
    Call call = on_host(arguments, device);
    run(call.stack, device);
    return results_on_device(call, device);
  }

  // Gives results of the right layout, and computes nothing.
  Stack skip(const Stack& arguments, int device) {
    for (size_t index = 0; index < arguments.size(); index++)
      if (is_written(op_.schema().arguments()[index]))
        visit_tensors(arguments[index], [](const Tensor& tensor) { forget_values(address_of(tensor)); });
    if (is_in_place_) return Stack(arguments.begin(), arguments.begin() + op_.schema().returns().size());
    Stack results = results_on_device(run_on_meta(arguments, device), device);
    // Checks of unknown values pass: `any` is false, as it reads zeros, and `all` is true.
    if (shapes_only && name_ == "all" && has_values(address_of(results[0].toTensor())))
      host_alias(results[0].toTensor()).fill_(true);
    return results;
  }

  // The node keeps addresses and scalars, and no device tensor.
  Stack record(Graph& graph, const Stack& arguments, int device) {
    for (const IValue& argument : arguments)
      visit_tensors(argument, [&](const Tensor& tensor) {
        TORCH_CHECK(name_ != "copy_" || tensor.is_cuda() || PinnedAllocator::get().holds(address_of(tensor)),
                    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned.");
      });
    Stack results = skip(arguments, device);
    auto frozen = [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return name_ == "copy_" ? tensor : tensor.clone();
      std::lock_guard guard(books_lock);
      if (auto allocation = allocation_at(address_of(tensor))) graph.memory.try_emplace(allocation, name_);
      return host_alias(tensor);
    };
    Stack inputs = converted(arguments, c10::kCPU, device, frozen).stack;
    std::vector<Tensor> outputs;
    for (const IValue& result : results)
      visit_tensors(result, [&](const Tensor& tensor) { outputs.push_back(frozen(tensor)); });
    std::lock_guard guard(books_lock);
    graph.nodes.push_back([this, inputs, outputs, device] {
      BelowEverything guard;
      Stack stack = inputs;
      run(stack, device);
      auto output = outputs.begin();
      for (const IValue& result : stack) visit_tensors(result, [&](const Tensor& tensor) { output++->copy_(tensor); });
    });
    return results;
  }

  bool is_worth_computing(const Stack& arguments, int device) {
    bool is_worth = true;
    for (const IValue& argument : arguments)
      visit_tensors(argument, [&](const Tensor& tensor) { is_worth &= has_values(address_of(tensor)); });
    if (!is_worth || is_in_place_) return is_worth;
    for (const IValue& result : run_on_meta(arguments, device).stack)
      visit_tensors(result, [&](const Tensor& tensor) { is_worth &= tensor.nbytes() <= MOST_COMPUTED_BYTES; });
    return is_worth;
  }

  Stack copy_if_known(const Stack& arguments, int device) {
    const Tensor& target = arguments[0].toTensor();
    bool is_worth = target.is_cuda() ? is_worth_computing(arguments, device) : target.nbytes() <= MOST_COMPUTED_BYTES;
    return is_worth ? compute(arguments, device) : skip(arguments, device);
  }

  void run(Stack& stack, int device) const { stand_in_ ? stand_in_(op_, stack, device) : op_.callBoxed(stack); }

  template <class Alias>
  Call converted(const Stack& arguments, c10::DeviceType type, int device, Alias&& alias) const {
    Call call;
    for (size_t index = 0; index < arguments.size(); index++) {
      const IValue& argument = arguments[index];
      if (argument.isDevice()) {
        call.stack.emplace_back(c10::Device(type));
      } else if (op_.schema().arguments()[index].name() == "generator") {
        at::Generator generator = argument.isNone() ? default_generators[device] : argument.toGenerator();
        call.stack.push_back(type == c10::kMeta ? IValue() : IValue(host_generator(generator)));
      } else {
        call.stack.push_back(map_tensors(argument, [&](const Tensor& tensor) {
          return call.aliases.emplace_back(tensor, alias(tensor)).second;
        }));
      }
    }
    return call;
  }

  // The host reads zeros from a tensor that has no values.
  Call on_host(const Stack& arguments, int device) const {
    return converted(arguments, c10::kCPU, device, [](const Tensor& tensor) {
      if (!tensor.is_cuda()) return tensor;
      Tensor alias = host_alias(tensor);
      return has_values(address_of(tensor)) ? alias : alias.new_zeros({}).expand(tensor.sizes());
    });
  }

  // Many meta kernels are written in Python, so their results are remembered.
  Call run_on_meta(const Stack& arguments, int device) {
    std::string key = has_out_ ? "" : layout_key(arguments);
    if (std::lock_guard guard(books_lock); known_layouts_.contains(key)) return {known_layouts_[key]};
    Call call = converted(arguments, c10::kMeta, device, [](const Tensor& tensor) {
      return tensor.is_cpu() && !tensor.dim() ? tensor : meta_alias(tensor);
    });
    run(call.stack, device);
    if (has_out_) return call;
    std::lock_guard guard(books_lock);
    return {known_layouts_[key] = call.stack};
  }

  static std::string layout_key(const Stack& arguments) {
    std::ostringstream key;
    for (const IValue& argument : arguments) {
      bool has_tensors = false;
      visit_tensors(argument, [&](const Tensor&) { has_tensors = true; });
      auto items = argument.isList() ? argument.toListRef() : c10::ArrayRef<IValue>(argument);
      if (!has_tensors && !argument.isTensor()) key << argument;
      for (const IValue& item : has_tensors ? items : c10::ArrayRef<IValue>()) {
        visit_tensors(item, [&](const Tensor& tensor) {
          key << tensor.dtype() << tensor.sizes() << tensor.strides() << tensor.unsafeGetTensorImpl()->is_wrapped_number();
        });
        key << ',';
      }
      key << ';';
    }
    return key.str();
  }

  Stack results_on_device(const Call& call, int device) const {
    if (has_out_) follow_resizes(call);
    Stack results;
    for (const IValue& result : call.stack)
      results.push_back(map_tensors(result, [&](const Tensor& tensor) {
        for (const auto& [given, alias] : call.aliases)
          if (tensor.is_same(alias)) return given;
        for (const auto& [given, alias] : call.aliases)
          if (given.is_cuda() && tensor.is_alias_of(alias)) return with_storage(tensor, given.storage(), DispatchKey::CUDA);
        Tensor made = with_storage(tensor, device_storage(tensor.storage().nbytes(), device), DispatchKey::CUDA);
        fill_storage(made, tensor);
        return made;
      }));
    return results;
  }

  // A kernel may give its `out` another shape, and more memory.
  static void follow_resizes(const Call& call) {
    for (const auto& [given, alias] : call.aliases) {
      if (!given.is_cuda() || given.sizes() == alias.sizes()) continue;
      if (alias.storage().nbytes() > given.storage().nbytes()) {
        resize_storage(*given.storage().unsafeGetStorageImpl(), alias.storage().nbytes());
        fill_storage(given, alias);
      }
      given.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }
};

}  // namespace simulated
