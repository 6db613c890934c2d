//! Generates the service without `protoc`.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method =
        Method::builder().name("echo").route_name("Echo").codec_path("tonic_prost::ProstCodec");
    let method = method.input_type("crate::Payload").output_type("crate::Payload").build();
    Builder::new().compile(&[Service::builder()
        .name("Echo")
        .package("peer")
        .method(method)
        .build()]);
}
