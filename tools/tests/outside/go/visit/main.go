// visit TOPIC FILE...: with each librdkafka properties file, writes a record and reads it back. Prints ok, or what
// went wrong.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func options(file string) []kgo.Opt {
	settings := map[string]string{}
	for line := range strings.Lines(string(must(os.ReadFile(file)))) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		settings[key] = value
	}
	chosen := []kgo.Opt{kgo.SeedBrokers(settings["bootstrap.servers"]), kgo.RequestRetries(1)}
	if strings.HasSuffix(settings["security.protocol"], "SSL") {
		config := &tls.Config{RootCAs: x509.NewCertPool()}
		config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(settings["ssl.ca.location"])))
		if own := settings["ssl.key.location"]; own != "" {
			certificate := must(tls.LoadX509KeyPair(own, own))
			config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
		}
		chosen = append(chosen, kgo.DialTLSConfig(config))
	}
	user, password := settings["sasl.username"], settings["sasl.password"]
	switch settings["sasl.mechanism"] {
	case "PLAIN":
		chosen = append(chosen, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	case "SCRAM-SHA-256":
		chosen = append(chosen, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()))
	case "SCRAM-SHA-512":
		chosen = append(chosen, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha512Mechanism()))
	}
	return chosen
}

func visit(topic, file string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	client := must(kgo.NewClient(options(file)...))
	defer client.Close()
	if err := client.Ping(ctx); err != nil {
		return err
	}
	written, err := client.ProduceSync(ctx, &kgo.Record{Topic: topic, Value: []byte(file)}).First()
	if err != nil {
		return err
	}
	client.AddConsumePartitions(map[string]map[int32]kgo.Offset{topic: {written.Partition: kgo.NewOffset().At(written.Offset)}})
	fetched := client.PollRecords(ctx, 1)
	if err := fetched.Err(); err != nil {
		return err
	} else if read := string(fetched.Records()[0].Value); read != file {
		return fmt.Errorf("read %s", read)
	}
	return nil
}

func main() {
	for _, file := range os.Args[2:] {
		if err := visit(os.Args[1], file); err != nil {
			fmt.Println(err)
		} else {
			fmt.Println("ok")
		}
	}
}
