// How the adapter's own tensor operations are dispatched.

#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tutti {

// PlainDispatch hides them from autograd, and from the modes and transforms of whichever thread happens to run them.
class PlainDispatch {
 private:
  const c10::impl::ForceDispatchKeyGuard guard_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace tutti
